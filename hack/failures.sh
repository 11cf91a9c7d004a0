#!/usr/bin/env bash
# Reads the output of `go test -v`, and prints what each failed test said, without the controller's log.
set -euo pipefail
awk '
  /^=== (RUN|CONT|NAME) / { test = $3; next }
  /^ *--- FAIL: /         { printf "%s\n%s", $0, said[$3]; next }
  /^ *--- /               { next }
  /^ +[IWE][0-9][0-9][0-9][0-9] / { next }
  /^    / && ++lines[test] <= 40 { said[test] = said[test] $0 "\n" }
'
