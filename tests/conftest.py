import signal

# A shell's background jobs ignore Ctrl-C, which several tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)
