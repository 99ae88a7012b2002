# @package model
decoder: null
