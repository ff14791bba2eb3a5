/* Handles, and the checks with which each call on one begins. */
#include "handle.h"

#include <pthread.h>

/* handle_of gives equal handles for equal things, as callers compare them. None is ever freed. */
struct handle *handle_of(enum kind kind, int gpu, serial_t serial)
{
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
	static struct handle *buckets[251];
	struct handle **bucket = &buckets[(serial + gpu) % LENGTH(buckets)], *handle;

	pthread_mutex_lock(&mutex);
	for (handle = *bucket; handle && (handle->kind != kind || handle->gpu != gpu || handle->serial != serial);)
		handle = handle->next;
	if (!handle) {
		handle = malloc(sizeof *handle);
		*handle = (struct handle){kind, gpu, serial, *bucket, 0};
		*bucket = handle;
	}
	pthread_mutex_unlock(&mutex);
	return handle;
}

int enter(const char *function, const struct handle *handle, unsigned kinds, struct call *call, int changes)
{
	if (!is_initialized())
		return NVML_ERROR_UNINITIALIZED;
	if (!handle || !(handle->kind & kinds))
		return NVML_ERROR_INVALID_ARGUMENT;
	memset(call, 0, sizeof *call);
	TRY(fault(function, handle->gpu, changes ? &call->later : NULL));
	read_card(handle->gpu, &call->card);
	if (call->card.lost || call->card.detached)
		return NVML_ERROR_GPU_IS_LOST;
	if (changes && is_confined())
		return NVML_ERROR_NO_PERMISSION;
	if (handle->kind == GPU_INSTANCE)
		call->gi = find_gi(&call->card, handle->serial);
	else if (handle->kind != WHOLE_GPU && (call->ci = find_ci(&call->card, handle->serial)))
		call->gi = &call->card.gis[call->ci->gi - 1];
	return handle->kind == WHOLE_GPU || call->gi ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

int copy_text(const char *value, char *out, unsigned length)
{
	if (strlen(value) >= length)
		return NVML_ERROR_INSUFFICIENT_SIZE;
	strcpy(out, value);
	return NVML_SUCCESS;
}

int get_text(const char *file, const char *key, char *out, unsigned length)
{
	char value[256];
	return text(file, key, value, sizeof value) ? copy_text(value, out, length) : NVML_ERROR_NOT_SUPPORTED;
}
