package simulation

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

var update = flag.Bool("update", false, "rewrite the scripts' expected output")

// TestScripts runs each file under testdata. A line that starts with "> " is a
// command, the indented lines below it are the controller's decisions, and the
// rest is comment. "wait" shows what happens as time passes, and "skip" does not.
func TestScripts(t *testing.T) {
	paths, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(paths) == 0 {
		t.Fatalf("found no scripts: %v", err)
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			want, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			got := runScript(t, string(want))
			if *update {
				if err := os.WriteFile(path, []byte(got), 0o600); err != nil {
					t.Fatal(err)
				}
			} else if diff := cmp.Diff(string(want), got); diff != "" {
				t.Errorf("the decisions have changed (-want +got); if that is right, run with -update:\n%s", diff)
			}
		})
	}
}

func runScript(t *testing.T, source string) string {
	s := &script{T: t, world: newWorld(true)}
	for text := range strings.Lines(source) {
		if strings.HasPrefix(text, "  ") {
			continue
		}
		s.out.WriteString(text)
		if command, is := strings.CutPrefix(text, "> "); is {
			s.trace = nil
			s.run(strings.Fields(command))
		}
		if s.broken != "" {
			t.Fatalf("%s, at %s", s.broken, text)
		}
	}
	return s.out.String()
}

type script struct {
	*testing.T
	*world
	out strings.Builder
}

func (s *script) duration(text string) time.Duration {
	d, err := time.ParseDuration(text)
	if err != nil {
		s.Fatal(err)
	}
	return d
}

func (s *script) run(words []string) {
	switch verb, args := words[0], words[1:]; verb {
	case "bare":
		s.builtin = false
	case "join":
		s.joinNodes(strings.Split(args[0], ","), args[1:])
	case "kill", "revive":
		s.setDead(s.node(args[0]), verb == "kill")
	case "apply":
		s.applyManifest(args[0], args[1], args[2:])
	case "skip":
		s.pass(s.duration(args[0]), never)
	case "wait":
		s.pass(s.duration(args[0]), never)
		s.printTrace()
	case "status":
		s.printStatus()
	default:
		s.Fatalf("unknown command %q", verb)
	}
}

func (s *script) joinNodes(names, options []string) {
	var taints []corev1.Taint
	for _, option := range options {
		if taint, known := map[string]corev1.Taint{"gated": s.gate.Taint, "dedicated": dedicated}[option]; known {
			taints = append(taints, taint)
		}
	}
	for _, name := range names {
		s.join(name, "a", taints...).full = slices.Contains(options, "full")
	}
}

func (s *script) applyManifest(name, image string, options []string) {
	set := find(s.sets, func(set *daemonSet) bool { return set.name == name })
	sh, settings := shape{image: image}, []func(){}
	for _, option := range options {
		switch key, value, _ := strings.Cut(option, "="); key {
		case string(crashes), string(refused), string(rejected):
			sh.flaw = flaw(key)
		case "tolerant":
			sh.tolerates = true
		case "critical":
			sh.critical = true
		case "pool":
			sh.pool = value
		case "maxSurge", "maxUnavailable":
			settings = append(settings, func() { set.surge, set.budget = key == "maxSurge", intstr.Parse(value) })
		case "minReady":
			settings = append(settings, func() { set.minReady = s.duration(value) })
		case "canaryNodes":
			settings = append(settings, func() { set.rollout.CanaryNodes = intstr.Parse(value) })
		case "surgeFallback":
			settings = append(settings, func() { set.rollout.SurgeFallback = config.SurgeFallback(value) })
		default:
			s.Fatalf("unknown option %q", option)
		}
	}
	if set == nil {
		set = s.addSet(name, sh)
	}
	set.setTemplate(sh)
	for _, apply := range settings {
		apply()
	}
}

func (s *script) printTrace() {
	for _, l := range s.trace {
		if l.actor != "kubelet" {
			fmt.Fprintf(&s.out, "  %s\n", l)
		}
	}
}

func (s *script) printStatus() {
	for _, set := range s.sets {
		report := s.controller.workers[set].report
		fmt.Fprintf(&s.out, "  %s: %s: %s\n", set.name, report.Phase, report.Message)
		if len(report.Skipped) > 0 {
			fmt.Fprintf(&s.out, "  %s: skipped %s\n", set.name, plan.Summarize(report.Skipped))
		}
	}
	for _, n := range s.nodes {
		if n.has(s.gate.Taint.Key) {
			d := s.judge(n.Node)
			fmt.Fprintf(&s.out, "  %s: %s, %s: %s\n", n.Name, d.Phase, d.Reason, d.Message)
		}
	}
}
