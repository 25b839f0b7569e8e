#!/bin/sh
# Usage: catch2.sh REPORT PROGRAM [ARGUMENTS...]
# Runs a Catch2 program for Meson: a skip if every case skips, and a failure if no case matches.
report=$1
shift
mkdir -p "$(dirname "$report")"
"$@" --order decl --reporter console --reporter "xml::out=$report"
case $? in
0) exit 0 ;;
# All skipped. Older releases exit with the number of failed assertions, so ask the report too.
4) grep -q '<OverallResultsCases successes="0" failures="0"' "$report" && exit 77 ;;
esac
exit 1
