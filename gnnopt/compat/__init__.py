"""Every private or experimental torch name that gnnopt uses. tests/compat fails if torch moves one."""
