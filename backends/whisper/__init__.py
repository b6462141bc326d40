"""The `whisper` backend: speech to text, with faster-whisper."""

import os

# ONNX Runtime, which finds the speech in a recording, would report to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
