#!/bin/sh
# Runs nvcc, and fails if ptxas serialized wgmma. That halves a kernel's speed, yet ptxas reports it as a mere note.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *"instructions are serialized"* | *"warpgroup.wait is injected"* | *"'setmaxnreg' ignored"*) exit 1 ;;
esac
exit $status
