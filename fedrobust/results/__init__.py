"""What a run leaves behind: its `result` and `predictor`, its `checkpoint` and its `folder`."""
