"""Exports of a model: the evidence bundle, ONNX graphs, and a page that runs them."""
