# shellcheck shell=bash
export LC_ALL=C
unset GZIP TAR_OPTIONS

# archive FOLDER FILE keeps nothing of this machine: no owner, time, umask or order.
archive() {
	tar --create --format=ustar --sort=name --mtime=2000-01-01T00:00Z --owner=0 --group=0 --numeric-owner \
		--mode=a-st,u=rwX,go=rX --directory "$(dirname "$1")" "$(basename "$1")" | gzip --no-name >"$2"
}
