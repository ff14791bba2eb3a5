package termsafe

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyVisibleCharactersPassUnchanged(t *testing.T) {
	for text, want := range map[string]string{
		`team/pod "é" 日本 a\b`: `team/pod "é" 日本 a\b`,
		"\x1b]0;title\a":      `\x1b]0;title\a`,
		"a\tb\r\nc\x7f":       `a\tb\r\nc\x7f`,
		"\u009b2J":            `\u009b2J`,
		"\x9b2J":              `\x9b2J`,
		"\u202egpu\u200b":     `\u202egpu\u200b`,
	} {
		assert.Equal(t, want, Clean(text))
	}
}
