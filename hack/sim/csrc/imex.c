/* What the IMEX programs and CUDA share. */
#include "imex.h"

#include <stdarg.h>
#include <sys/socket.h>
#include <sys/un.h>

int unix_socket(const char *path, int listens)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	errno = ENAMETOOLONG;
	if ((size_t)snprintf(address.sun_path, sizeof address.sun_path, "%s", path) < sizeof address.sun_path) {
		if (listens)
			unlink(path);
		if (listens ? !bind(fd, (void *)&address, sizeof address) && !listen(fd, 64) : !connect(fd, (void *)&address, sizeof address))
			return fd;
	}
	close(fd);
	return -1;
}

int receive_line(int connection, char line[LINE_SIZE])
{
	for (int n = 0; n < LINE_SIZE && recv(connection, line + n, 1, 0) == 1; n++)
		if (line[n] == '\n')
			return !(line[n] = 0);
	return 0;
}

/* ask_imex returns the reply's status, or -1 if none has come. */
int ask_imex(int connection, char reply[LINE_SIZE], const char *format, ...)
{
	char line[LINE_SIZE], *text;
	va_list args;

	va_start(args, format);
	vsnprintf(line, sizeof line, format, args);
	va_end(args);
	if (send(connection, line, strlen(line), MSG_NOSIGNAL) < 0 || !receive_line(connection, line))
		return -1;
	int status = strtol(line, &text, 10);
	strcpy(reply, text + (*text == ' '));
	return status;
}

/* setting reads a key of a config file, and returns 0 if there is no such file. */
int setting(const char *config, const char *key, const char *otherwise, char value[PATH_MAX])
{
	char *lines = NULL;
	size_t size;
	FILE *file = fopen(config, "re");

	if (!file)
		return 0;
	if (getdelim(&lines, &size, 0, file) < 0 || !value_in(lines, key, value, PATH_MAX))
		strcpy(value, otherwise);
	free(lines);
	fclose(file);
	return 1;
}
