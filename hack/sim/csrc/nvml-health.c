/* What a card says about its health when it is asked. */
#include "handle.h"

#include <time.h>

enum { ERRORS_UNCORRECTED = 1, COUNTER_AGGREGATE = 1, FIELD_RECOVERY_ACTION = 230, VALUE_UNSIGNED_INT = 1 };

int nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, unsigned type, unsigned counter, unsigned long long *count)
{
	ENTER(device, WHOLE_GPU);
	if (type > ERRORS_UNCORRECTED || counter > COUNTER_AGGREGATE)
		return NVML_ERROR_INVALID_ARGUMENT;
	*count = type == ERRORS_UNCORRECTED ? call.card.ecc_errors : 0;
	return NVML_SUCCESS;
}

int nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed)
{
	ENTER(device, WHOLE_GPU);
	*corrected = *uncorrected = *pending = *failed = 0;
	return NVML_SUCCESS;
}

/* The call succeeds even where a field does not: each has a status of its own. */
int nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values)
{
	ENTER(device, WHOLE_GPU);
	for (nvmlFieldValue_t *field = values; field < values + count; field++) {
		*field = (nvmlFieldValue_t){field->fieldId, field->scopeId, time(NULL) * 1000000LL, 0, VALUE_UNSIGNED_INT, NVML_SUCCESS, {.ullVal = 0}};
		if (field->fieldId >= FIELD_RECOVERY_ACTION && BRANCH < 565)
			field->nvmlReturn = NVML_ERROR_INVALID_ARGUMENT;
		else if (field->fieldId != FIELD_RECOVERY_ACTION)
			field->nvmlReturn = NVML_ERROR_NOT_SUPPORTED;
		else
			field->value.uiVal = call.card.recovery_action;
	}
	return NVML_SUCCESS;
}
