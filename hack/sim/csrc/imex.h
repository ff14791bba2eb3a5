/*
 * The protocol of the stand-in for nvidia-imex: one line a request, and one a reply, which is a
 * CUDA status and perhaps a text.
 *
 *	status                      on the command socket
 *	export CHANNEL TEXT         on the socket that stands for the kernel; the reply is NODE ID
 *	import CHANNEL NODE ID      there too; the reply is the text
 *	read DOMAIN CHANNEL ID      from a peer, over TCP; DOMAIN is a hash of its nodes file and its clique
 */
#ifndef IMEX_H
#define IMEX_H

#include "sim.h"

#define KERNEL_SOCKET "imex/kernel"

enum { LINE_SIZE = 256, EXPORT_SIZE = 64 };
enum { CUDA_ERROR_INVALID_HANDLE = 400, CUDA_ERROR_ILLEGAL_ADDRESS = 700, CUDA_ERROR_NOT_PERMITTED = 800, CUDA_ERROR_NOT_SUPPORTED = 801, CUDA_ERROR_SYSTEM_NOT_READY = 802 };

int unix_socket(const char *path, int listens);
int receive_line(int connection, char line[LINE_SIZE]);
int ask_imex(int connection, char reply[LINE_SIZE], const char *format, ...);
int setting(const char *config, const char *key, const char *otherwise, char value[PATH_MAX]);
int check_imports(void);

#endif
