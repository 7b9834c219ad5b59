# shellcheck shell=sh
# Takes an archive of $1 bytes from standard input, and runs the rest of its arguments as the agent.
# It is one function, so that the shell has read all of it before the archive follows.
run_agent() {
    size=$1
    shift
    directory=
    trap 'rm -rf "$directory"' EXIT
    trap 'exit 1' HUP INT PIPE TERM
    # Memory first, as the disk may be full. Any of them may be mounted noexec.
    for base in /run /dev/shm /tmp /var/tmp "$HOME"; do
        directory=$(mktemp -d "$base/nettrace.XXXXXX" 2>/dev/null) || continue
        { echo '#!/bin/sh' >"$directory/try" && chmod +x "$directory/try" && "$directory/try"; } 2>/dev/null && break
        rm -rf "$directory"
        directory=
    done
    if [ -z "$directory" ]; then
        echo "there is no directory to write a program to and run it from" >&2
        exit 1
    fi
    cd "$directory" || exit
    echo nettrace-ready
    head -c "$size" | tar -xzf - || exit
    # The files go as soon as the agent runs, so that not even SIGKILL leaves them.
    "$@" agent | {
        IFS= read -r greeting
        rm -rf "$directory"
        printf '%s\n' "$greeting"
        exec cat
    }
    exit
}
