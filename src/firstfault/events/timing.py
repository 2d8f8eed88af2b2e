"""Where a rank's time goes."""
