"""Running a trained model: the fast copy, the tasks that score and predict, users' scans, and pictures."""
