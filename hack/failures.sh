#!/usr/bin/env bash
# Reads the output of `go test -v`, and prints the last that each failed test said, without the controller's log.
set -euo pipefail
awk '
  /^=== (RUN|CONT|NAME) / { test = $3; next }
  /^(panic:|FAIL)/        { print; next }
  /^ *--- FAIL: / {
    print
    for (i = lines[$3] - 39; i <= lines[$3]; i++) if (i > 0) print said[$3, i]
    next
  }
  /^ *--- /                       { next }
  /^ +[IWE][0-9][0-9][0-9][0-9] / { next }
  /^    /                         { said[test, ++lines[test]] = $0 }
'
