#!/bin/sh
# A compiler launcher that fails when ptxas spills registers or serializes wgmma. Either one keeps
# a kernel correct and makes it slow, and ptxas reports the second as a mere note. This reads the
# output of the whole command, so it also sees what ccache replays.
log=$("$@" 2>&1)
status=$?
[ -z "$log" ] || printf '%s\n' "$log" >&2
[ "$status" -eq 0 ] || exit "$status"

if printf '%s\n' "$log" | grep -Eq 'Registers are spilled|\(C751[0-5]\)|instructions are serialized'; then
  echo "error: a kernel spills registers or has serialized wgmma (see ptxas above)" >&2
  exit 1
fi
