"""Each way to build a control vector, and its calibration."""
