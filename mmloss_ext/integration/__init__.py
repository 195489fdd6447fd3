"""What the adapters for mmseg and mmdet share: specifications, patching, scopes and the log."""
