"""The keypoint model: one detected point, a map of free space, and a predictor that reads a patch of that map."""
