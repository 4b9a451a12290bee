# shellcheck shell=bash
# What the test scripts share. docs/testing.md shows how a suite uses it.

ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
: "${WEFT_INCLUDE:=$ROOT/include}"
: "${WEFT_TEST_CACHE:=${XDG_CACHE_HOME:-$HOME/.cache}/weft-test}"
EXIT_SKIPPED=77
passed=0
failed=0

# Sets `features` to cargo's options. VERBS=yes adds the verbs link, and gets its build tools.
need_features() {
	features=()
	[ "${VERBS-}" = yes ] || return 0
	features=(--features verbs)
	# shellcheck disable=SC2046 # It prints a list.
	"$ROOT/packaging/verbs-tools" || need_apt $("$ROOT/packaging/verbs-tools" --packages)
}

# build_library debug|release: builds it and prints the folder of its libfabric.so.1.
build_library() {
	local folder=${CARGO_TARGET_DIR:-$ROOT/target}/$1
	need_features >&2
	quietly cargo build --manifest-path "$ROOT/Cargo.toml" --profile "${1/debug/dev}" \
		"${features[@]}" >&2 || return
	realpath "$folder"
}

# Sets WEFT_LIB to the folder of the library under test: the release build, unless it is set.
need_library() {
	[ -n "${WEFT_LIB-}" ] || WEFT_LIB=$(build_library release) || exit
	WEFT_LIB=$(realpath "$WEFT_LIB")
	export WEFT_LIB
}

# skip REASON: ends the suite. The reason says what is missing and how to get it.
skip() {
	echo "$*"
	exit $((failed > 0 ? 1 : EXIT_SKIPPED))
}

# quietly COMMAND...: shows its output only if it fails.
quietly() {
	local log status=0
	log=$(mktemp)
	"$@" >"$log" 2>&1 </dev/null || status=$?
	[ "$status" = 0 ] || tail -n 60 "$log" | sed 's/^/    /'
	rm -f "$log"
	return "$status"
}

# check NAME COMMAND...: one counted test. As in any condition, `set -e` is off inside it.
check() {
	local name=$1 start=$SECONDS
	shift
	if quietly "$@"; then
		passed=$((passed + 1))
		echo "ok $name ($((SECONDS - start)) s)"
	else
		failed=$((failed + 1))
		echo "FAIL $name ($((SECONDS - start)) s)"
	fi
}

# The last command of a suite that used check.
finish() {
	echo "$passed passed, $failed failed"
	[ "$failed" = 0 ]
}

# need_apt PACKAGE...: Debian packages, installed if this is root.
need_apt() {
	local package missing=()
	for package; do
		dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
			missing+=("$package")
	done
	[ ${#missing[@]} != 0 ] || return 0
	if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
		skip "needs Debian packages: sudo apt-get install ${missing[*]}"
	fi
	echo "installing ${missing[*]}"
	quietly apt-get update || exit
	DEBIAN_FRONTEND=noninteractive quietly apt-get -o DPkg::Lock::Timeout=300 install -y \
		--no-install-recommends "${missing[@]}" || exit
}

# cached VARIABLE INSTALLER PACKAGE...: sets VARIABLE to a folder that INSTALLER has filled.
# The folder is named after the package list, so a new version gets a new folder.
cached() {
	local variable=$1 installer=$2 folder
	shift 2
	folder=$WEFT_TEST_CACHE/${variable,,}-$(echo "$installer $*" | sha256sum | cut -c1-8)
	mkdir -p "$WEFT_TEST_CACHE"
	(
		flock 9
		[ ! -e "$folder/.complete" ] || exit 0
		echo "installing $* in $folder"
		rm -rf "$folder"
		"$installer" "$folder" "$@" && touch "$folder/.complete"
	) 9>"$folder.lock" || exit
	printf -v "$variable" %s "$folder"
}

install_conda() {
	command -v micromamba >/dev/null ||
		skip "needs micromamba on PATH: see https://mamba.readthedocs.io"
	quietly micromamba create -y -q --override-channels -c conda-forge -p "$@"
}

install_venv() {
	python3 -m venv "$1" >/dev/null 2>&1 ||
		skip "needs Python 3 with venv: sudo apt-get install python3-venv"
	quietly "$1/bin/pip" install "${@:2}"
}

# need_conda VARIABLE PACKAGE=VERSION...: sets VARIABLE to a conda-forge environment.
need_conda() { cached "$1" install_conda "${@:2}"; }

# need_venv VARIABLE PACKAGE==VERSION...: sets VARIABLE to a Python virtual environment.
need_venv() { cached "$1" install_venv "${@:2}"; }

# Set MPICH and OPENMPI to the prefixes of the MPIs that every suite uses.
need_mpich() { need_conda MPICH mpich=5.0.2 libfabric=2.6.0; }
need_openmpi() { need_conda OPENMPI openmpi=5.0.11 libfabric=2.6.0; }
