"""The `piper` backend: text to speech, with Piper's voices."""

import os

# ONNX Runtime, which runs the voices, would report to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
