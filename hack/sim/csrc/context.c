/*
 * Each CUDA context is a file that its process keeps a lock on. The lock ends with
 * the process, and the kernel tells its holder's PID in the namespace of whoever asks.
 */
#include "sim.h"

#include <dirent.h>

static void context_path(int gpu, serial_t serial, char path[PATH_MAX])
{
	char file[64];

	snprintf(file, sizeof file, "contexts/%d.%llu", gpu, serial);
	state_path(file, path);
}

/* open_context returns the descriptor to write its changes to. The file gets its name once it is locked. */
int open_context(int gpu, struct context *context)
{
	char draft[PATH_MAX], path[PATH_MAX];

	context->serial = now();
	context_path(-1, context->serial, draft);
	context_path(gpu, context->serial, path);
	int fd = fault("context", gpu, NULL) ? -1 : open(draft, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
	if (fd >= 0 && (fchmod(fd, 0644) || fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) || write(fd, context, sizeof *context) < 0 || rename(draft, path)))
		unlink(draft);
	return fd;
}

void close_context(int fd, int gpu, const struct context *context)
{
	char path[PATH_MAX];

	context_path(gpu, context->serial, path);
	unlink(path);
	close(fd);
}

/* read_contexts clears away those that have ended. A process must except its own, since closing that file would unlock it. */
unsigned read_contexts(int gpu, serial_t except, struct context contexts[MAX_CONTEXTS])
{
	char path[PATH_MAX];
	unsigned count = 0;
	serial_t serial;
	int on;

	state_path("contexts", path);
	DIR *dir = opendir(path);
	for (struct dirent *entry; dir && count < MAX_CONTEXTS && (entry = readdir(dir));) {
		if (sscanf(entry->d_name, "%d.%llu", &on, &serial) != 2 || on != gpu || serial == except)
			continue;
		struct flock lock = {.l_type = F_RDLCK};
		int fd = openat(dirfd(dir), entry->d_name, O_RDONLY | O_CLOEXEC);
		if (!fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type == F_UNLCK)
			unlinkat(dirfd(dir), entry->d_name, 0);
		else if (read(fd, &contexts[count], sizeof *contexts) == sizeof *contexts)
			contexts[count++].pid = lock.l_pid;
		close(fd);
	}
	if (dir)
		closedir(dir);
	return count;
}

/* A limit is kept by its cgroup's inode, which is the same in every namespace, and which no later cgroup has. */
void limit_file(int gpu, unsigned long long cgroup, char file[64])
{
	snprintf(file, 64, "cards/limits/%d.%llu", gpu, cgroup);
}

/* nearest_limit looks from the caller's cgroup upwards, as the module does with the misc controller. It returns -1 for none. */
long long nearest_limit(int gpu, unsigned long long *cgroup)
{
	char line[PATH_MAX], path[PATH_MAX + 16] = "", file[64];
	FILE *own = fopen("/proc/self/cgroup", "re");
	struct stat st;

	while (own && fgets(line, sizeof line, own))
		if (!strncmp(line, "0::", 3))
			snprintf(path, sizeof path, "/sys/fs/cgroup%.*s", (int)strcspn(line + 3, "\n"), line + 3);
	if (own)
		fclose(own);
	for (*cgroup = 0; strlen(path) >= strlen("/sys/fs/cgroup"); *strrchr(path, '/') = 0) {
		if (stat(path, &st))
			continue;
		limit_file(gpu, st.st_ino, file);
		long long hard = number(file, "hard", -1);
		if (hard >= 0) {
			*cgroup = st.st_ino;
			return hard;
		}
	}
	return -1;
}
