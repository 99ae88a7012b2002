# @package _global_
# The built-in ViT, trained from scratch. Its settings are model.depth, model.patch_size and the others of conf/model/tiny.yaml.
