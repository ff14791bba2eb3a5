package main

import (
	"fmt"
	"os"
	"time"

	"github.com/bombsimon/logrusr/v4"
	"github.com/sirupsen/logrus"
	"github.com/spf13/pflag"
	"k8s.io/klog/v2"
)

type logFlags struct{ format, level string }

func (f *logFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.format, "log-format", "text", "format of the log on standard error: text or json")
	flags.StringVar(&f.level, "log-level", "info", "debug, info, warn or error")
}

// setUp configures the standard logger, which NRI and ttrpc use too,
// and sends klog through it. Standard output is left to the audit log.
func (f *logFlags) setUp() (*logrus.Logger, error) {
	log := logrus.StandardLogger()
	log.SetOutput(os.Stderr)
	switch f.format {
	case "text":
		log.SetFormatter(&logrus.TextFormatter{FullTimestamp: true, TimestampFormat: time.RFC3339Nano})
	case "json":
		log.SetFormatter(&logrus.JSONFormatter{TimestampFormat: time.RFC3339Nano})
	default:
		return nil, fmt.Errorf("--log-format must be text or json, not %q", f.format)
	}
	parsed, err := logrus.ParseLevel(f.level)
	if err != nil {
		return nil, fmt.Errorf("--log-level must be debug, info, warn or error, not %q", f.level)
	}
	log.SetLevel(parsed)
	klog.SetLogger(logrusr.New(log))
	return log, nil
}
