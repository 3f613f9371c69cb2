"""The bodies of requests and answers, one API after another. Nothing here waits or sends."""
