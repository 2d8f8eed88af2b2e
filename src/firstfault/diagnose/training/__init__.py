"""The training checks: from the witnesses' readings to findings, while the job runs. One module a family."""
