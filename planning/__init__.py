"""From a config to a checked plan, before any rank starts."""
