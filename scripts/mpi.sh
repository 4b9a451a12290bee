# shellcheck shell=bash
# What the MPI suites share. Source it after lib.sh.

JOB_SECONDS=${JOB_SECONDS:-120}
job_user=()

# build_checks PREFIX NAME: compiles c_tests/mpi for the MPI in PREFIX, and sets CHECKS to it.
build_checks() {
	CHECKS=$ROOT/build/mpi/checks-$2
	mkdir -p "${CHECKS%/*}"
	cc -O1 -g -Wall -Wextra -Werror -fopenmp -isystem "$1/include" -o "$CHECKS" \
		"$ROOT"/c_tests/mpi/*.c -L"$1/lib" -Wl,-rpath,"$1/lib" -lmpi
}

# job COMMAND...: runs a launcher on loopback only, and keeps its output in $output.
# The ranks print their counters, which shows that the traffic went through this library.
job() {
	local status=0
	output=$(FI_STATS=1 "${job_user[@]}" "$ROOT/scripts/isolated" timeout -k 5 "$JOB_SECONDS" "$@" 2>&1) ||
		status=$?
	echo "$output"
	return "$status"
}

# as_plain_user FUNCTION...: its jobs have a plain user's limits, as the C cases do.
as_plain_user() {
	local job_user=("$ROOT/build/c_tests/as_plain_user")
	make -s -C "$ROOT/c_tests" LIB="$WEFT_LIB" INCLUDE="$WEFT_INCLUDE" ../build/c_tests/as_plain_user &&
		"$@"
}

# lines COUNT REGEX: that many lines of $output match.
lines() {
	local found
	found=$(grep -cE "$2" <<<"$output")
	[ "$found" = "$1" ] || { echo "$found lines, not $1, match: $2" && false; }
}

# carried RANKS PROVIDER: every rank sent through that provider, over the link that it should
# use for peers on this host and over no other.
carried() {
	local link=${2/hybrid/shm}
	lines "$1" "^weft: .*\b$2\b.* link $link: .*frames sent [1-9]" &&
		lines "$1" "^weft: .* link .*frames sent [1-9]"
}
