"""What `gnnopt run` does inside a script: it compiles the modules that pass messages, and accounts for the time.

A script pays for each of these only once it needs it:

    processes, imports, tally    at the start, with no package but Python's own
    outermost, probe             when the script imports torch
    compiling                    when a module may pass messages
    comparing                    with --compare
    summary, page                at the end
"""
