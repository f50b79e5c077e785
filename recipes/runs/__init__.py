"""What training recipes share: the run's folder, its budget, validation and logs."""
