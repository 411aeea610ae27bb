"""Export to ONNX, and run on ONNX Runtime. Both need the extra `onnx`."""
