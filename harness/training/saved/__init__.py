"""Using saved checkpoints: choosing one, and forking, evaluating or predicting from it."""
