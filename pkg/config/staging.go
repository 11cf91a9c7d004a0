package config

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Staging holds the settings under `rollout:` that say which nodes get a release first, and when the others follow.
type Staging struct {
	CanarySelector Selector `json:"canarySelector,omitzero"`
	// CanaryPer are label keys. Each combination of their values gets a canary.
	CanaryPer []string `json:"canaryPer"`
	Steps     []Step   `json:"steps,omitempty"`
	Checks    []Check  `json:"checks,omitempty"`
	Windows   Windows  `json:"windows,omitempty"`
}

var defaultStaging = Staging{CanaryPer: []string{corev1.LabelArchStable}}

// Staged returns the staging settings, or their defaults. The caller must not change them.
func (r Rollout) Staged() *Staging { return cmp.Or(r.Staging, &defaultStaging) }

// SkipsChecks reports whether there are checks, and neither a canary nor a step in which to ask them.
func (r Rollout) SkipsChecks() bool {
	return len(r.Staged().Checks) > 0 && len(r.Staged().Steps) == 0 && isZero(&r.CanaryNodes)
}

// Paced reports whether steps or windows can keep a node waiting for its turn.
func (s *Staging) Paced() bool { return len(s.Steps) > 0 || len(s.Windows) > 0 }

func (s *Staging) isDefault() bool {
	return s.CanarySelector.IsZero() && slices.Equal(s.CanaryPer, defaultStaging.CanaryPer) && len(s.Steps)+len(s.Checks)+len(s.Windows) == 0
}

// Step is one entry of rollout.steps.
type Step struct {
	Selector Selector `json:"selector,omitzero"`
	// By is a label key. If it is set, the entry stands for one step for each of that label's values.
	By string `json:"by,omitempty"`
	// Nodes is how many of the selected nodes have the release when the step ends. A percentage rounds up.
	Nodes   intstr.IntOrString `json:"nodes"`
	Soak    metav1.Duration    `json:"soak,omitzero"`
	Approve bool               `json:"approve,omitempty"`
}

var allNodes = intstr.FromString("100%")

// Describe says in words which nodes the step is for. Value is that of the label By, or empty for nodes without it.
func (s Step) Describe(value string) string {
	text := "nodes"
	switch {
	case s.By != "" && value == "":
		text += " without the label " + s.By
	case s.By != "":
		text += fmt.Sprintf(" with %s=%s", s.By, value)
	}
	if !s.Selector.IsZero() {
		text += " that match " + s.Selector.String()
	}
	if s.Nodes == allNodes {
		return "all " + text
	}
	return s.Nodes.String() + " of the " + text
}

// Check is one entry of rollout.checks. Exactly one of Prometheus and HTTP is set.
type Check struct {
	Name       string          `json:"name"`
	Interval   metav1.Duration `json:"interval"`
	Timeout    metav1.Duration `json:"timeout"`
	Prometheus PrometheusCheck `json:"prometheus,omitzero"`
	HTTP       HTTPCheck       `json:"http,omitzero"`
}

// PrometheusCheck fails if Query returns a series. It passes only if Expect, where that is set, returns one.
type PrometheusCheck struct {
	URL    string `json:"url"`
	Query  string `json:"query"`
	Expect string `json:"expect,omitempty"`
}

// HTTPCheck passes on a 2xx status, and fails on 412.
type HTTPCheck struct {
	URL string `json:"url"`
}
