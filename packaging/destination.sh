# shellcheck shell=sh
# Where install and uninstall work, from PREFIX and DESTDIR.

fail() {
	echo "$(basename "$0"): $*" >&2
	exit 1
}

# A shell leaves the tilde of `make PREFIX=~/x` alone, unless it is bash.
case ${PREFIX:?is empty} in \~ | \~/*) PREFIX=$HOME${PREFIX#\~} ;; esac
PREFIX=$(realpath --canonicalize-missing --no-symlinks -- "$PREFIX")
destination=${DESTDIR-}$PREFIX
# Lists what was installed, so that nothing else is ever removed.
manifest=share/weft/manifest

is_installed() {
	[ -f "$destination/$manifest" ]
}

remove_installed() {
	while read -r file; do
		rm -f -- "$destination/$file"
	done <"$destination/$manifest"
}
