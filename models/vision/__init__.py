"""One adapter per vision family: pictures to inputs on the host, and inputs to features on the device."""
