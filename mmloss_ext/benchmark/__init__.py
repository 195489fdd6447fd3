"""Times the fused losses against baselines, for `mmloss benchmark`."""
