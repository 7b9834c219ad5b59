#!/bin/sh
# Stands in for a C compiler and an archiver where nothing is linked: it leaves their outputs empty.
for word in "$@"; do
    case $word in
    *.o | *.a) : >>"$word" ;;
    esac
done
