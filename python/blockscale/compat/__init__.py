"""Other projects' calls, so that their users change one import."""
