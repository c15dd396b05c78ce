"""Writing the decoding loop as a SavedModel or as ONNX graphs."""
