"""From a trained network to graphs that ONNX Runtime runs, in fp32 and in int8, and the files that hold them."""
