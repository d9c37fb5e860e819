"""Jobs in containers. All is worked out from /proc: no runtime is ever asked."""
