package config

import (
	"fmt"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Condition is a test of one of a node's conditions. Its text form is TYPE=STATUS or TYPE!=STATUS.
type Condition struct {
	Type    corev1.NodeConditionType
	Negated bool
	Status  corev1.ConditionStatus
}

// Accepts reports whether the test passes. The status is empty if the node lacks the condition.
func (c Condition) Accepts(status corev1.ConditionStatus) bool {
	return (status == c.Status) != c.Negated
}

func (c Condition) String() string {
	if c.Negated {
		return fmt.Sprintf("%s!=%s", c.Type, c.Status)
	}
	return fmt.Sprintf("%s=%s", c.Type, c.Status)
}

// MarshalText is part of [encoding.TextMarshaler].
func (c Condition) MarshalText() ([]byte, error) { return []byte(c.String()), nil }

var conditionForm = regexp.MustCompile(`^\s*([\w./-]+)\s*(!=|==?)\s*(\w+)\s*$`)

// UnmarshalText is part of [encoding.TextUnmarshaler]. Like `kubectl wait`, it takes the status in any case.
func (c *Condition) UnmarshalText(text []byte) error {
	if parts := conditionForm.FindStringSubmatch(string(text)); parts != nil {
		for _, status := range []corev1.ConditionStatus{corev1.ConditionTrue, corev1.ConditionFalse, corev1.ConditionUnknown} {
			if strings.EqualFold(parts[3], string(status)) {
				*c = Condition{Type: corev1.NodeConditionType(parts[1]), Negated: parts[2] == "!=", Status: status}
				return nil
			}
		}
	}
	return fmt.Errorf("invalid condition %q", text)
}
