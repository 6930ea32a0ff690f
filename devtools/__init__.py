"""Tools for developing jobguard: private servers, a test VM and the demo. Not part of the wheel."""
