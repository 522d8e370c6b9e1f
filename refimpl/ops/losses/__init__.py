"""Binary cross entropy."""
