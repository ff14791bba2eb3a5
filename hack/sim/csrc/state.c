/*
 * The files that stand for the kernel. Each is replaced whole, so a reader takes
 * no lock, and a process that is frozen or killed cannot stop or mislead one.
 */
#include "sim.h"

#include <time.h>

enum { TEXT_SIZE = 8192 };

void state_path(const char *file, char path[PATH_MAX])
{
	const char *dir = getenv(STATE_VARIABLE);
	snprintf(path, PATH_MAX, "%s/%s", dir ? dir : SIM_STATE_DIR, file);
}

/* read_file returns the number of bytes read, which is 0 for a missing file. */
size_t read_file(const char *file, void *data, size_t size)
{
	char path[PATH_MAX];

	state_path(file, path);
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return 0;
	ssize_t n = read(fd, data, size);
	close(fd);
	return n < 0 ? 0 : n;
}

/* write_file makes the file's folders too. A file has one writer at a time. */
int write_file(const char *file, const void *data, size_t size)
{
	char path[PATH_MAX], draft[PATH_MAX + 8];

	state_path(file, path);
	for (char *slash = path + strlen(path) - strlen(file); (slash = strchr(slash, '/')); *slash++ = '/') {
		*slash = 0;
		if (!mkdir(path, 0755))
			chmod(path, 0755);
	}
	snprintf(draft, sizeof draft, "%s.new", path);
	int fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
	if (fd < 0)
		return errno == EACCES || errno == EROFS ? NVML_ERROR_NO_PERMISSION : NVML_ERROR_UNKNOWN;
	int failed = fchmod(fd, 0644) || write(fd, data, size) != (ssize_t)size;
	close(fd);
	return failed || rename(draft, path) ? NVML_ERROR_UNKNOWN : NVML_SUCCESS;
}

/* value_in finds the value of a key=value line, and returns 0 if there is none. */
int value_in(const char *lines, const char *key, char *out, size_t size)
{
	size_t n = strlen(key);

	while (*lines) {
		size_t length = strcspn(lines, "\n");
		if (!strncmp(lines, key, n) && lines[n] == '=') {
			snprintf(out, size, "%.*s", (int)(length - n - 1), lines + n + 1);
			return 1;
		}
		lines += length + (lines[length] == '\n');
	}
	return 0;
}

long long number_in(const char *lines, const char *key, long long otherwise)
{
	char value[32];
	return value_in(lines, key, value, sizeof value) ? atoll(value) : otherwise;
}

int text(const char *file, const char *key, char *out, size_t size)
{
	char lines[TEXT_SIZE];

	lines[read_file(file, lines, sizeof lines - 1)] = 0;
	return value_in(lines, key, out, size);
}

long long number(const char *file, const char *key, long long otherwise)
{
	char value[32];
	return text(file, key, value, sizeof value) ? atoll(value) : otherwise;
}

/* lock_state opens the folder anew, so that it excludes threads as well as processes. */
int lock_state(void)
{
	char path[PATH_MAX];

	state_path(".", path);
	int lock = open(path, O_RDONLY | O_CLOEXEC);
	while (flock(lock, LOCK_EX) && errno == EINTR)
		;
	return lock;
}

/* Closing is not enough while a child that was just forked shares the descriptor. */
void unlock_state(int lock)
{
	flock(lock, LOCK_UN);
	close(lock);
}

void sleep_ms(long long ms)
{
	struct timespec left = {ms / 1000, ms % 1000 * 1000000};

	while (ms > 0 && nanosleep(&left, &left) && errno == EINTR)
		;
}

serial_t now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000ULL + t.tv_nsec;
}
