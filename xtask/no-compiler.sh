#!/bin/sh
# Stands in for a C compiler and archiver whose output is never linked: it makes each output file empty.
previous=
for word; do
    case $previous:$word in
    *:-\?) exit 1 ;; # Only Microsoft's compiler takes this.
    -o:* | *:*.a) : >"$word" ;;
    esac
    previous=$word
done
