package config

import (
	"strings"

	"k8s.io/apimachinery/pkg/labels"
)

// Selector picks nodes by their labels. Its text form is that of `kubectl -l`.
// The zero value picks every node.
type Selector struct{ parsed labels.Selector }

// IsZero reports whether the selector picks every node.
func (s Selector) IsZero() bool { return s.parsed == nil || s.parsed.Empty() }

// Matches reports whether a node with these labels is picked.
func (s Selector) Matches(nodeLabels map[string]string) bool {
	return s.IsZero() || s.parsed.Matches(labels.Set(nodeLabels))
}

// Equal reports whether two selectors are written alike, but for order and spaces.
func (s Selector) Equal(other Selector) bool { return s.String() == other.String() }

func (s Selector) String() string {
	if s.IsZero() {
		return ""
	}
	return s.parsed.String()
}

// Requirements are the terms of the selector, all of which must hold.
func (s Selector) Requirements() labels.Requirements {
	if s.IsZero() {
		return nil
	}
	requirements, _ := s.parsed.Requirements() // only labels.Nothing has none to give
	return requirements
}

// MarshalText is part of [encoding.TextMarshaler].
func (s Selector) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText is part of [encoding.TextUnmarshaler].
func (s *Selector) UnmarshalText(text []byte) (err error) {
	s.parsed, err = labels.Parse(strings.TrimSpace(string(text)))
	return err
}
