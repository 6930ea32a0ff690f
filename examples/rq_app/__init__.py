"""A small RQ application that trains models under jobguard."""
