"""The front for ZeroMQ clients: a process with one ROUTER socket."""
