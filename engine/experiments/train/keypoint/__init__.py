"""The staged training of the keypoint model: detector, free motion, scene encoder, predictor, validation."""
