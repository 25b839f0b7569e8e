#!/bin/sh
# Usage: archive.sh OUTPUT OBJCOPY AR COMPILER [ARGUMENTS...]
# Links the library into one object, in which only moekern_* are global. So what it holds of CUDA's
# runtime and of C++'s cannot meet a program's own.
set -eu
output=$1 objcopy=$2 ar=$3
shift 3
"$@" -r -nostdlib -Wl,--force-group-allocation -o "$output.o"
# Unique symbols can be made local only once they are weak.
"$objcopy" --wildcard --weaken-symbol='_Z*' "$output.o"
"$objcopy" --wildcard --keep-global-symbol='moekern_*' --strip-debug "$output.o"
rm -f "$output"
"$ar" rcsD "$output" "$output.o"
rm "$output.o"
