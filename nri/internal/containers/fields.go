package containers

import "time"

// IsStatic reads a sandbox's annotations. The kubelet sets this one on every pod.
func IsStatic(annotations map[string]string) bool {
	source := annotations["kubernetes.io/config.source"]
	return source == "file" || source == "http"
}

// Time converts a runtime's nanoseconds, of which 0 means never.
func Time(nanoseconds int64) time.Time {
	if nanoseconds <= 0 {
		return time.Time{}
	}
	return time.Unix(0, nanoseconds).UTC()
}
